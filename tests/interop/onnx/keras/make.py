"""Writes the files beside it. It needs TensorFlow and tf2onnx, which the tests do not; they were 2.22 and 1.17."""

from pathlib import Path

import numpy as np


def models(keras):
    layers = keras.layers

    def chain(shape, *steps):
        return keras.Sequential([keras.Input(shape), *steps])

    def gated_mobile():
        x = image = keras.Input((9, 9, 3))
        x = layers.Conv2D(8, 3, strides=2, padding="same", use_bias=False)(layers.Rescaling(2.0, -1.0)(x))
        x = layers.Activation("hard_silu")(layers.BatchNormalization()(x))
        y = layers.ReLU(6.0)(layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(x)))
        gate = layers.Dense(4, "relu")(layers.GlobalAveragePooling2D()(y))
        y = layers.Multiply()([y, layers.Reshape((1, 1, 8))(layers.Dense(8, "hard_sigmoid")(gate))])
        x = layers.Concatenate()([x + layers.Conv2D(8, 1)(y), layers.AveragePooling2D(2, 1, "same")(x)])
        x = layers.SeparableConv2D(6, 3, activation="swish")(layers.ZeroPadding2D(((0, 1), (1, 0)))(x))
        return keras.Model(image, layers.Dense(3, "softmax")(layers.GlobalMaxPooling2D()(x)))

    def unet():
        image = keras.Input((8, 8, 2))
        skip = layers.Conv2D(4, 3, padding="same", activation="elu")(image)
        x = layers.Conv2D(6, 3, 2, "same", activation=lambda x: keras.activations.gelu(x, approximate=True))(
            layers.MaxPooling2D(3, 2, "same")(skip)
        )
        x = layers.UpSampling2D()(layers.Conv2DTranspose(4, 3, 2, "same")(x))
        x = layers.UpSampling2D(interpolation="bilinear")(layers.Concatenate()([x, skip]))
        return keras.Model(image, layers.Conv2D(2, 1, activation="sigmoid")(layers.Cropping2D(4)(x)))

    return {
        "mlp": chain((6, 5), layers.Flatten(), layers.Dense(8), layers.PReLU(), layers.Dense(1, "sigmoid")),
        "cnn": chain(
            (10, 10, 1),
            *(layers.Conv2D(4, 3, activation="relu"), layers.MaxPooling2D(), layers.Conv2D(6, 2), layers.LeakyReLU()),
            *(layers.Flatten(), layers.Dropout(0.5), layers.Dense(3, "softmax")),
        ),
        "signal": chain(
            (16, 3),
            layers.Conv1D(4, 3, padding="causal", activation="relu"),
            *(layers.Conv1D(4, 3, padding="causal", dilation_rate=2), layers.BatchNormalization()),
            *(layers.MaxPooling1D(), layers.Dense(5, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(3)),
        ),
        "gated_mobile": gated_mobile(),
        "unet": unet(),
    }


def main():
    import keras
    import tensorflow as tf
    import tf2onnx

    rng = np.random.default_rng(0)
    for name, model in models(keras).items():
        for weight in model.weights:
            weight.assign(
                rng.uniform(0.5, 1.5, weight.shape) if "variance" in weight.name else rng.normal(0, 0.4, weight.shape)
            )
        signature = [tf.TensorSpec(model.input_shape, name="x")]
        function = tf.function(lambda x, model=model: model(x))
        tf2onnx.convert.from_function(function, signature, output_path=str(Path(__file__).with_name(f"{name}.onnx")))


if __name__ == "__main__":
    main()
