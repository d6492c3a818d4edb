"""The advice that ends a refusal to import an operation."""

NO_LAYER = (
    "no layer here computes it. Move it out of the model if it comes first or last, "
    "put in its place one of the operations that the manual lists, or train it with wb.interop.TorchModel"
)
NEEDS_TORCH_MODEL = (
    "attention and recurrence are not layers here. Give the module to wb.interop.TorchModel, which trains and prunes "
    "it in PyTorch"
)
INNER_SOFTMAX = f"a softmax can only end the model, over its classes. Inside it, {NEEDS_TORCH_MODEL}"
