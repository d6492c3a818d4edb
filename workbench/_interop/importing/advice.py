"""What a refusal tells the user to do."""

NO_LAYER = (
    "no layer here computes it. Move it out of the model if it comes first or last, "
    "or put in its place one of the operations that the manual lists"
)
NEEDS_TORCH_MODEL = (
    "attention and recurrence are not layers here. They need wb.interop.TorchModel, which trains a module in PyTorch "
    "and is not in this release; until then, use a schedule in your own PyTorch loop, as the manual shows"
)
INNER_SOFTMAX = f"a softmax can only end the model, over its classes. Inside it, {NEEDS_TORCH_MODEL}"
