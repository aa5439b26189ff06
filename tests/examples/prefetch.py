"""Download the pretrained models of the examples, so that their tests need no network."""

MODELS = ("microsoft/resnet-18", "distilbert/distilbert-base-uncased")
FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.txt")
FILES += ("preprocessor_config.json",)

if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for model in MODELS:
        snapshot_download(model, allow_patterns=list(FILES))
