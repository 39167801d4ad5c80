"""Jobs that detect, recognize, rate and make sound."""

from pathlib import Path

import numpy as np

from benchmarks.libraries.inputs import RATE, loudness, sentences, speech, voice
from benchmarks.libraries.models import WHISPER, exported


def optimum_whisper(folder: Path):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    path = exported(WHISPER, folder)
    model = ORTModelForSpeechSeq2Seq.from_pretrained(path, use_merged=True)
    processor = AutoProcessor.from_pretrained(path)
    features = processor(speech(folder), sampling_rate=RATE, return_tensors="pt").input_features
    return lambda: processor.batch_decode(model.generate(features, language="en"))


def onnx_asr(folder: Path):
    from onnx_asr import load_model

    path = exported(WHISPER, folder)
    model, wave = load_model("whisper", path), speech(folder)
    return lambda: model.recognize(wave, language="en")


def silero_vad(folder: Path):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, wave = load_silero_vad(onnx=True), torch.from_numpy(speech(folder))
    return lambda: get_speech_timestamps(wave, model)


def faster_whisper(folder: Path):
    """Its voice detector is the part that runs on ONNX Runtime."""
    from faster_whisper.vad import get_speech_timestamps

    wave = np.tile(speech(folder), 4)
    return lambda: get_speech_timestamps(wave, min_silence_duration_ms=500)


def openwakeword(folder: Path):
    from openwakeword import Model

    wave = (speech(folder) * 32767).astype(np.int16)
    model = Model()

    def scores() -> np.ndarray:
        model.predict_clip(wave)
        return model.preprocessor.get_features(16)

    return scores


def piper_tts(folder: Path):
    say = voice()
    return lambda: loudness(say(sentences(1)[0]))


def kokoro_onnx(folder: Path):
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    style = np.random.default_rng(1).normal(0, 0.03, (1, 1, 256)).astype(np.float32)
    np.savez(voices := folder / "voices.npz", made=style.repeat(512, axis=0))
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    model = Kokoro(path, str(voices))
    return lambda: loudness(model.create("Hello from the other side.", "made", trim=False)[0])


def speechmos(folder: Path):
    from speechmos import dnsmos

    wave = np.resize(speech(folder), 19 * RATE // 2)
    return lambda: np.array(list(dnsmos.run(wave, RATE).values()))


def basic_pitch(folder: Path):
    import soundfile
    from basic_pitch import FilenameSuffix, build_icassp_2022_model_path
    from basic_pitch.inference import Model, predict

    seconds = np.arange(22050) / 22050
    arpeggio = [np.sin(2 * np.pi * hertz * seconds) / 2 for hertz in (262, 330, 392)]
    soundfile.write(path := folder / "arpeggio.wav", np.concatenate(arpeggio), 22050)
    model = Model(build_icassp_2022_model_path(FilenameSuffix.onnx))
    return lambda: sorted(int(note[2]) for note in predict(path, model)[2])


JOBS = (
    *(optimum_whisper, onnx_asr, silero_vad, faster_whisper, openwakeword),
    *(piper_tts, kokoro_onnx, speechmos, basic_pitch),
)
