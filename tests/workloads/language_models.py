"""Tiny checkpoints with a tokenizer of one token for each character."""

import json

import torch

from tests.workloads.hf_libraries import transformers

SPECIAL_TOKENS = ["<pad>", "</s>", "<unk>", "<turn>"]
VOCABULARY = [*SPECIAL_TOKENS, *"abcdefghijklmnopqrstuvwxyz :</>\n"]
END_ID = VOCABULARY.index("</s>")
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<turn>' + m.role + ':' + m.content | trim + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
_SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "intermediate_size": 32}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
_MODELS = {
    "causal_lm": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            **_SIZES, eos_token_id=END_ID, tie_word_embeddings=True, max_position_embeddings=128
        )
    ),
    "seq2seq": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            **{"vocab_size": len(VOCABULARY), "d_model": 16, "d_kv": 8, "d_ff": 32},
            **{"num_layers": 1, "num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0},
        )
    ),
    "token_classification": lambda: transformers.BertForTokenClassification(
        transformers.BertConfig(
            **_SIZES,
            **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
            id2label={0: "long", 1: "short"},
        )
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(VOCABULARY), n_embd=16, n_layer=1, n_head=2)
    ),
}


def save_checkpoint(directory, name, dtype=torch.float32, chat_template=None):
    import tokenizers

    ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    if name in ("seq2seq", "token_classification"):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", END_ID)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"},
        extra_special_tokens=["<turn>"],
        chat_template=chat_template,
    ).save_pretrained(directory)
    torch.manual_seed(0)
    _MODELS[name]().to(dtype).save_pretrained(directory)
    return directory


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
