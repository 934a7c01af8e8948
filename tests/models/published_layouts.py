"""Tiny checkpoints of the newer families, whose files are laid out as the published ones are."""

import functools
import json
import shutil

import numpy as np
from families import saved
from safetensors.numpy import save_file
from tokenizer_cases import edit, empty_folder, new_folder, theirs, vocabulary
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from jaxops.text._tokenizer_steps import LLAMA_WORDS, QWEN_WORDS

END, START, STOP = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
BEGIN, FINISH = "<|begin_of_text|>", "<|end_of_text|>"


def said_by(role):
    return f'messages | selectattr("role", "eq", "{role}") | map(attribute="content") | first'


# As Qwen3-Reranker's, it picks messages by their role and ends where the answer would start.
JUDGE = (
    f'{{%- set task = {said_by("system")} | default("the cats") -%}}\n'
    f"{START}system\nyes{STOP}\n{START}user\na: {{{{ task }}}}\n"
    f"b: {{{{ {said_by('query')} }}}}\nx>{{{{ {said_by('document')} }}}}{STOP}\n"
    f"{START}b\n<think>\n\n</think>\n\n\n"
)
# As a chat model's, it skips the roles that it does not know.
ASSISTANT = (
    "{% for each in messages if each.role in ('system', 'user', 'assistant') %}"
    f"{START}{{{{ each.role }}}}\n{{{{ each.content }}}}{STOP}\n{{% endfor %}}"
    f"{{% if add_generation_prompt %}}{START}b\n{{% endif %}}"
)


def _byte_level(pattern, **options):
    found = vocabulary("bytes")
    words = [token for token in found["vocab"] if token != END] + ["yes", "no"]
    ids = {token: index for index, token in enumerate(dict.fromkeys(words))}
    library = Tokenizer(models.BPE(ids, found["merges"], **options))
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return library


def _sentence_piece():
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return Tokenizer(models.BPE(**vocabulary("merges"), **options))


def _frame(library, single, pair):
    specials = [(x, library.token_to_id(x)) for x in {*single.split()} - {"$A"}]
    return processors.TemplateProcessing(single, pair, specials)


def _plain(*tokens):
    return [AddedToken(token, normalized=False) for token in tokens]


def _qwen(appends_end, template):
    library = _byte_level(QWEN_WORDS)
    library.normalizer = normalizers.NFC()
    library.add_special_tokens([END, START, STOP])
    library.add_tokens(_plain("<think>", "</think>"))
    steps = [processors.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False)]
    steps += [_frame(library, f"$A {END}", f"$A $B {END}")] * appends_end
    library.post_processor = processors.Sequence(steps)
    return library, {
        **{"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "add_prefix_space": False},
        **{"bos_token": None, "unk_token": None, "eos_token": STOP, "pad_token": END},
        **{"additional_special_tokens": [START, STOP], "extra_special_tokens": {}},
        **{"errors": "replace", "split_special_tokens": False, "chat_template": template},
    }


def _llama_3(single, pair, **settings):
    library = _byte_level(LLAMA_WORDS, ignore_merges=True)
    library.add_special_tokens([BEGIN, FINISH, "<|mask|>"])
    steps = [processors.ByteLevel(trim_offsets=False), _frame(library, single, pair)]
    library.post_processor = processors.Sequence(steps)
    return library, {
        **{"bos_token": BEGIN, "eos_token": FINISH, "pad_token": FINISH, **settings},
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
    }


def _llama_2(*, is_legacy):
    """It ends each text with the token that it also pads with, on the left."""
    library = _sentence_piece()
    if is_legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        library.normalizer = normalizers.Sequence(steps)
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    library.add_special_tokens(["<unk>", "<s>", "</s>"])
    library.post_processor = _frame(library, "<s> $A </s>", "<s> $A </s> <s>:1 $B:1 </s>:1")
    return library, {
        **{"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True},
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"},
        **{"legacy": is_legacy, "add_prefix_space": None, "padding_side": "left"},
        **{"sp_model_kwargs": {}, "use_default_system_prompt": False},
        "additional_special_tokens": ["<unk>", "<s>", "</s>"],
    }


def _gemma():
    library = _sentence_piece()
    library.normalizer = normalizers.Replace(" ", "▁")
    library.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    library.add_special_tokens(["<pad>", "<eos>", "<bos>", "<unk>"])
    library.add_tokens(_plain("<mask>", "\n", "\n\n", "▁▁", "▁▁▁", "<table>", "\t", "\t\t"))
    images = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>"}
    library.add_special_tokens([*images.values()])
    pair = "<bos> $A <eos> <bos>:1 $B:1 <eos>:1"
    library.post_processor = _frame(library, "<bos> $A <eos>", pair)
    return library, {
        **{"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "add_eos_token": True},
        **{f"{role}_token": f"<{role}>" for role in ("bos", "eos", "pad", "unk", "mask")},
        **{"extra_special_tokens": images, **images, "padding_side": "right"},
        **{"sp_model_kwargs": None, "spaces_between_special_tokens": False},
    }


# The model's type, and its tokenizer with the settings. The last two have BERT's and XLM-R's.
LAYOUTS = {
    "qwen3-embedding": ("qwen3", lambda: _qwen(True, ASSISTANT)),
    "qwen3-reranker": ("qwen3", lambda: _qwen(False, JUDGE)),
    "qwen2.5": ("qwen2", lambda: _qwen(False, ASSISTANT)),
    "llama-3": ("llama", lambda: _llama_3(f"{BEGIN} $A", f"{BEGIN} $A {BEGIN}:1 $B:1")),
    "eurobert": (
        "eurobert",
        lambda: _llama_3(f"$A {FINISH}", f"$A {FINISH} $B:1 {FINISH}:1", mask_token="<|mask|>"),
    ),
    "llama-2": ("llama", lambda: _llama_2(is_legacy=True)),
    "e5-mistral": ("mistral", lambda: _llama_2(is_legacy=True)),
    "mistral-v0.3": ("mistral", lambda: _llama_2(is_legacy=False)),
    "embeddinggemma": ("gemma3_text", _gemma),
    "nomic-embed": ("nomic_bert", "bert"),
    "gte-multilingual": ("gte", "xlm-roberta"),
}


def tokenizer_folder(layout):
    """As transformers 4 wrote it, with every added token in tokenizer_config.json too."""
    model_type, make = LAYOUTS[layout]
    if isinstance(make, str):
        folder = new_folder(make)
    else:
        folder, (library, settings) = empty_folder(), make()
        library.save(str(folder / "tokenizer.json"))
        added = {x.pop("id"): x for x in json.loads(library.to_str())["added_tokens"]}
        edit(folder, **settings, added_tokens_decoder=added, clean_up_tokenization_spaces=False)
    edit(folder, model_max_length=131072)
    edit(folder, "config.json", model_type=model_type)
    return folder


_MODULES = "sentence_transformers.models."
CAUSAL, CLASSIFIER = "ForCausalLM", "ForSequenceClassification"


@functools.cache
def model_folder(layout, head="", **fields):
    """A tiny model with no sentence-transformers files, for texts of 96 tokens."""
    folder, family = tokenizer_folder(layout), LAYOUTS[layout][0]
    tokenizer = theirs(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 96, "num_labels": 1}
    original = saved(family, head, **sizes, pad_token_id=tokenizer.pad_token_id, **fields)[1]
    if head == CLASSIFIER:  # transformers' pipelines know no other limit.
        edit(folder, model_max_length=96)
    return shutil.copytree(original, folder, dirs_exist_ok=True)


def _with_modules(folder, modules, **settings):
    listed = [{"idx": 0, "name": "0", "path": "", "type": f"{_MODULES}Transformer"}]
    for index, (name, config) in enumerate(modules, start=1):
        path = f"{index}_{name.rpartition('.')[2]}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": name})
        if config:
            (folder / path).mkdir()
            edit(folder, f"{path}/config.json", **config)
    (folder / "modules.json").write_text(json.dumps(listed))
    edit(folder, "config_sentence_transformers.json", **settings)


@functools.cache
def embedder_folder(layout):
    """Qwen3's says that it is a causal LM, and has no sentence_bert_config.json."""
    head = "ForTokenClassification" if layout == "gte-multilingual" else ""
    folder = shutil.copytree(model_folder(layout, head), empty_folder(), dirs_exist_ok=True)
    modes = {
        "qwen3-embedding": "lasttoken",
        "e5-mistral": "lasttoken",
        "gte-multilingual": "cls_token",
    }
    flags = {
        "pooling_mode_mean_tokens": False,
        f"pooling_mode_{modes.get(layout, 'mean_tokens')}": True,
    }
    modules = [("Pooling", {"word_embedding_dimension": 64, "include_prompt": True} | flags)]
    prompts = {"query": "Instruct: the cat\nQuery:", "document": ""}
    widths = [(64, 128), (128, 64)] * (layout == "embeddinggemma")
    for inputs, outputs in widths:
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        modules.append(("Dense", {"in_features": inputs, "out_features": outputs} | plain))
        prompts = {"query": "task: a | query: ", "document": "title: none | text: "}
    modules = [(_MODULES + name, config) for name, config in [*modules, ("Normalize", None)]]
    _with_modules(folder, modules, prompts=prompts, similarity_fn_name="cosine")
    for index, shape in enumerate(widths, start=2):
        weight = np.random.default_rng(index).standard_normal(shape[::-1], np.float32)
        save_file({"linear.weight": weight}, folder / f"{index}_Dense/model.safetensors")
    if head:
        edit(folder, "config.json", architectures=["NewModel", f"New{head}"])
    if layout == "qwen3-embedding":
        edit(folder, "config.json", architectures=["Qwen3ForCausalLM"])
    else:
        edit(folder, "sentence_bert_config.json", max_seq_length=96, do_lower_case=False)
    return folder


@functools.cache
def causal_reranker():
    """As Qwen3-Reranker, whose tokenizer_config.json still has a chat model's template."""
    original = model_folder("qwen3-reranker", CAUSAL)
    folder = shutil.copytree(original, empty_folder(), dirs_exist_ok=True)
    edit(folder, chat_template=ASSISTANT)
    (folder / "chat_template.jinja").write_text(JUDGE)
    yes, no = theirs(folder).convert_tokens_to_ids(["yes", "no"])
    score = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"
    _with_modules(
        folder,
        [(score, {"true_token_id": yes, "false_token_id": no})],
        model_type="CrossEncoder",
        activation_fn="torch.nn.modules.linear.Identity",
        prompts={"query": "New York", "code": "a b"},
        default_prompt_name="query",
    )
    logits = {"method": "forward", "method_output_name": "logits"}
    edit(
        folder,
        "sentence_bert_config.json",
        transformer_task="text-generation",
        modality_config={"text": logits, "message": logits | {"format": "flat"}},
        module_output_name="causal_logits",
    )
    return folder
