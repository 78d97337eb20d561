"""`keras-gated demo`: from real speech to a served model."""

import time
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

import keras_gated as kg
import serving
from serving.atomic import replacing

EPOCHS = 30


def run(folder: Path) -> None:
    """Train a speaker classifier, export it, and predict the test set through `serving`."""
    folder.mkdir(parents=True, exist_ok=True)
    (train, train_labels), (test, test_labels) = kg.datasets.japanese_vowels()
    print(f"Japanese Vowels (Kudo, Toyama and Shimbo, CC BY 4.0): {len(train)} training utterances")

    keras.utils.set_random_seed(0)
    frames = np.concatenate(train)
    model = keras.Sequential(
        [
            keras.Input((None, 12), name="speech"),
            keras.layers.Normalization(mean=frames.mean(0).tolist(), variance=frames.var(0).tolist()),
            keras.layers.GaussianNoise(0.5),
            kg.Bidirectional(kg.GRU(64, return_sequences=True)),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(9, activation="softmax"),
        ]
    )
    trainer = kg.Trainer(model, keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    with tqdm(total=EPOCHS, desc="Training", unit="epoch") as bar:

        def advance(epoch: int, logs: dict[str, float]) -> None:
            bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)
            bar.update()

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=advance)]
        trainer.fit(train, train_labels, epochs=EPOCHS, batch_size=30, callbacks=callbacks, verbose=0)

    with replacing(folder / "vowels.keras") as draft:
        model.save(draft)
    kg.export_saved_model(model, folder / "saved_model")
    print(kg.export_onnx(model, folder / "vowels.onnx"))
    with replacing(folder / "test.parquet") as draft:
        pq.write_table(pa.table({"id": np.arange(len(test)), "speech": [x.tolist() for x in test]}), draft)

    predictor = serving.Predictor(folder / "vowels.onnx")
    served = np.array(predictor.predict(test))
    start = time.perf_counter()
    predictor.predict(test)
    rate = len(test) / (time.perf_counter() - start)
    in_keras = np.concatenate([model.predict_on_batch(x[None]) for x in test])
    gap = np.abs(served - in_keras).max()
    agreed = np.sum(served.argmax(1) == in_keras.argmax(1))

    files = f"{folder}/vowels.onnx {folder}/test.parquet"
    print(f"\nAccuracy:   {np.mean(served.argmax(1) == test_labels):.1%}")
    print(f"Agreement:  {agreed} of {len(test)} labels as in Keras, largest difference {gap:.1e}")
    print(f"Throughput: {rate:,.0f} sequences a second")
    print(f"Files:      {folder}/ holds vowels.keras, saved_model/, vowels.onnx and test.parquet")
    print(f"Next:       gated-serving predict {files} -o {folder}/speakers.parquet")
