"""One file per model: its state dict, and a header that says how to build it."""

import zipfile
import zlib
from typing import ClassVar, TypeVar

from torch import Tensor, nn

from kan_kernels.data.archive import FilePath, Header, read_archive, write_archive
from kan_kernels.functional.activations import Activation
from kan_kernels.layers.model import Model
from kan_kernels.layers.symbolic import MissingFunction
from kan_kernels.ops.checks import FLOAT_DTYPES

VERSION = 2
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}

_PREFIX = "kan_kernels."
_MALFORMED = (ValueError, KeyError, TypeError, IndexError, AttributeError, RuntimeError)
_UNREADABLE = (OSError, EOFError, zipfile.BadZipFile, zlib.error)

Saved = TypeVar("Saved", bound="SavedModel")


class SavedModel(Model):
    """A model with `save` and `load`. A subclass says how to describe and rebuild its modules."""

    kind: ClassVar[str]  # the class that can read its files

    def architecture(self) -> Header:
        """The header entries from which `from_architecture` builds modules of the same shapes."""
        raise NotImplementedError

    @classmethod
    def from_architecture(cls: type[Saved], header: Header, tensors: dict[str, Tensor]) -> Saved:
        """A model on the CPU that can load `tensors`, which this may upgrade in place."""
        raise NotImplementedError

    def save(self, path: FilePath) -> None:
        """Write the model to one file, without any training rows.

        Args:
            path: where to write. A file that is already there stays until the new one is whole.

        Example:
            >>> kk.FastKAN([2, 4, 1]).save("model.kan")
            >>> kk.FastKAN.load("model.kan").width
            [2, 4, 1]
        """
        frozen = [name for name, weight in self.named_parameters() if not weight.requires_grad]
        header = {"format": _PREFIX + self.kind, "version": VERSION, **self.architecture()}
        header |= {"seed": self.seed, "frozen": frozen, "training": self.training}
        tensors = {name: value.cpu() for name, value in self.state_dict().items()}
        try:
            if _modules(self._restore(header, dict(tensors))) != _modules(self):
                raise ValueError("it has modules of its own")
        except _MALFORMED as error:
            raise ValueError(
                f"cannot save this model, as it could not be restored: {error}"
            ) from None
        write_archive(path, header, tensors)

    @classmethod
    def load(cls: type[Saved], path: FilePath) -> Saved:
        """Read a model onto the CPU. Nothing in the file is run.

        Args:
            path: a file that `save` of the same class wrote, in this version or an earlier one.

        Example:
            >>> kk.KAN([2, 1], grid=7).save("model.kan")
            >>> kk.KAN.load("model.kan").grid
            7
        """
        with open(path, "rb") as file:
            try:
                header, tensors = read_archive(file)
                if not header["format"].startswith(_PREFIX):
                    raise ValueError(f"its format is {header['format']!r}")
                kind, version = header["format"].removeprefix(_PREFIX), header["version"]
                if version <= VERSION and kind == cls.kind:
                    return cls._restore(header, tensors)
            except MissingFunction as error:
                raise ValueError(f"cannot load {path}: {error}") from None
            except (*_MALFORMED, *_UNREADABLE) as error:
                raise ValueError(
                    f"{path} is damaged, or is not from {cls.kind}.save: {error}"
                ) from error
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this kan_kernels reads up to "
                f"{VERSION}: upgrade it"
            )
        raise ValueError(f"{path} holds a model of the class {kind}: read it with {kind}.load")

    @classmethod
    def _restore(cls: type[Saved], header: Header, tensors: dict[str, Tensor]) -> Saved:
        model = cls.from_architecture(header, tensors)
        model.load_state_dict(tensors)
        model.seed = int(header["seed"])
        for name in header["frozen"]:
            model.get_parameter(name).requires_grad_(False)
        return model.train(header["training"])


def dtype_name(weight: Tensor) -> str:
    return str(weight.dtype).removeprefix("torch.")


def named_activation(activation: Activation, level: int) -> str | None:
    if callable(activation):
        raise ValueError(
            f"cannot save layer {level}: its base function is code, which a file does not hold. "
            "Use a named one, or save the state_dict"
        )
    return activation


def _modules(model: nn.Module) -> list[tuple[str, type]]:
    return sorted((name, type(module)) for name, module in model.named_modules() if name)
