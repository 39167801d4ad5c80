"""Jobs that embed, rank and classify text."""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.libraries.inputs import sentences
from benchmarks.libraries.models import CROSS_ENCODER, GPT2, MINILM, exported, linked, minilm


def _cross_encoder(folder: Path, use_io_binding: bool):
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    path = exported(CROSS_ENCODER, folder)
    model = ORTModelForSequenceClassification.from_pretrained(path, use_io_binding=use_io_binding)
    texts = sentences(16)
    pairs = AutoTokenizer.from_pretrained(path)(
        ["What is a class?"] * 16, texts, padding=True, return_tensors="pt"
    )
    return lambda: model(**pairs).logits.numpy()


def optimum_cross_encoder(folder: Path):
    return _cross_encoder(folder, use_io_binding=False)


def optimum_io_binding(folder: Path):
    return _cross_encoder(folder, use_io_binding=True)


def optimum_gpt2(folder: Path):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = ORTModelForCausalLM.from_pretrained(path := exported(GPT2, folder))
    prompt = AutoTokenizer.from_pretrained(path)(sentences(1), return_tensors="pt")
    return lambda: model.generate(**prompt, min_new_tokens=16, max_new_tokens=16).tolist()


def sentence_transformers(folder: Path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(minilm()), backend="onnx")
    return lambda: model.encode(sentences(64), normalize_embeddings=True)


def fastembed(folder: Path):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    model = TextEmbedding(MINILM, specific_model_path=str(minilm()), cache_dir=str(folder))
    return lambda: np.array(list(model.embed(sentences(64), batch_size=16)))


def flashrank(folder: Path):
    from flashrank import Ranker, RerankRequest
    from flashrank.Config import default_model, model_file_map

    source, name = exported(CROSS_ENCODER, folder), model_file_map[default_model]
    files = {path.name: path for path in source.glob("*.json")} | {name: source / "model.onnx"}
    linked(folder / default_model, files)
    ranker = Ranker(cache_dir=str(folder))
    passages = [{"id": i, "text": text} for i, text in enumerate(sentences(16))]
    return lambda: [p["id"] for p in ranker.rerank(RerankRequest("What is a class?", passages))][:5]


def magika(folder: Path):
    from magika import Magika

    model, paths = Magika(), sorted(Path(json.__file__).parent.glob("*.py"))
    paths += [minilm() / "config.json", Path(sys.executable).resolve()]
    return lambda: [str(result.output.label) for result in model.identify_paths(paths)]


def chromadb(folder: Path):
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embed, source = ONNXMiniLM_L6_V2(), minilm()
    files = {path.name: path for path in [*source.glob("*.*"), source / "onnx" / "model.onnx"]}
    embed.DOWNLOAD_PATH = linked(folder / "chroma" / "onnx", files).parent
    return lambda: np.array(embed(sentences(8)))


def light_embed(folder: Path):
    from light_embed import TextEmbedding

    outputs = {"last_hidden_state": "token_embeddings"}
    config = {"onnx_file": "onnx/model.onnx", "pooling_mode": "mean", "onnx_output_map": outputs}
    model = TextEmbedding(str(minilm()), model_config=config)
    return lambda: np.array(model.encode(sentences(64)))


def skl2onnx(folder: Path):
    """A pipeline of word counts and a forest, which tells short sentences from long ones."""
    from onnxruntime import InferenceSession
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline

    texts = np.array(sentences(256))
    pipeline = make_pipeline(TfidfVectorizer(), RandomForestClassifier(random_state=0))
    pipeline.fit(texts, [len(text) // 30 for text in texts])
    model = to_onnx(pipeline, texts[:1], options={TfidfVectorizer: {"locale": "C"}})
    session = InferenceSession(model.SerializeToString())
    return lambda: np.array([[*row.values()] for row in session.run(None, {"X": texts})[1]])


JOBS = (
    *(optimum_cross_encoder, optimum_io_binding, optimum_gpt2, sentence_transformers, fastembed),
    *(flashrank, chromadb, light_embed, magika, skl2onnx),
)
