"""One module an op: its public function and its definition in plain JAX. Import from `jaxops`."""
