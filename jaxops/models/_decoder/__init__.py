"""What the families with Llama's block have in common. It is no family itself."""
