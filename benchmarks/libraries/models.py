"""Models from the Hugging Face Hub, for the libraries that bring none of their own."""

from pathlib import Path

MINILM = "Xenova/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
WHISPER = "openai/whisper-tiny"

_TASKS = {
    CROSS_ENCODER: "text-classification",
    GPT2: "text-generation-with-past",
    WHISPER: "automatic-speech-recognition-with-past",
}


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    names = """onnx/model.onnx config.json vocab.txt
        special_tokens_map.json tokenizer_config.json tokenizer.json"""
    return [Path(hf_hub_download(MINILM, name)) for name in names.split()][-1].parent


def exported(name: str, folder: Path) -> Path:
    from optimum.exporters.onnx import main_export

    if not (target := folder / name.partition("/")[2]).exists():
        main_export(name, draft := folder / "draft", _TASKS[name], do_validation=False)
        draft.rename(target)
    return target


def linked(folder: Path, files: dict[str, Path]) -> Path:
    """Return a folder that has these files by these names, as a library's own download would."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(path)
    return folder
