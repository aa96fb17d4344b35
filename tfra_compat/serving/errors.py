"""The refusal of an export that would not answer as the training graph does."""


class ExportError(ValueError):
    def __str__(self) -> str:
        return f"tfra_compat: cannot export: {super().__str__()}"
