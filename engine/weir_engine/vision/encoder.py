"""The local backend's `Vision`: a processor and a tower, behind caches."""

import logging
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from cachetools import LRUCache, cached
from PIL import Image

from weir_engine.loading.folder import FolderCheckpoint
from weir_engine.loading.load import Checkpoint
from weir_engine.loading.stored import UnsupportedError
from weir_engine.vision.processor import load_processor
from weir_engine.vision.rows import Encoded
from weir_engine.vision.tower import Tower
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings

log = logging.getLogger("weir")
T = TypeVar("T")

# Pixels wait between `expand` and `encode`. Those that do not fit are prepared again.
_WAITING_BYTES = 1 << 28
_ALIVE_PER_CACHE = 4


class Picture(Protocol):
    digest: bytes

    @property
    def image(self) -> Image.Image:
        """In RGB. Raises `WeirError` if its file is broken."""


P = TypeVar("P", bound=Picture)


class Encoder:
    """Pictures go through the tower one at a time. Callers that want the same one share the result."""

    def __init__(self, processor: Any, tower: Tower, cache_bytes: float) -> None:
        self.placeholder: str = processor.image_token
        # The most tokens that look ahead to one another, and so must be in one step.
        self.longest_run: int = max(
            getattr(processor, "image_seq_length", 0),
            getattr(processor.image_processor, "max_soft_tokens", 0),
        )
        self._processor, self._tower = processor, tower
        self._tower_lock, self._waiting_lock = threading.Lock(), threading.Lock()
        self._waiting: LRUCache[bytes, Mapping[str, Any]] = LRUCache(_WAITING_BYTES, _bytes_of)
        self._cache = LRUCache[bytes, Encoded](cache_bytes, lambda each: each.features.nbytes)
        # By digest, since a picture would keep its file in memory.
        self._encoded = cached(self._cache, lambda each: each.digest, condition=threading.Condition())(
            self._encode
        )
        # The processor makes several copies of an image's pixels.
        self._processing = threading.Semaphore(2)
        # Requests keep their features after the cache has dropped them. These are all that are alive.
        self._alive: dict[int, int] = {}
        self._most_alive = _ALIVE_PER_CACHE * cache_bytes
        # A processor that does not work fails here, and not at the first request.
        self._process(Image.new("RGB", (256, 64)))

    def missing(self, pictures: list[P]) -> list[P]:
        missing = [each for each in pictures if each.digest not in self._cache]
        if missing and sum(list(self._alive.values())) > self._most_alive:
            raise WeirError("too many images are in use (image_cache_gb); try again", code="overloaded")
        return missing

    def encode(self, picture: Picture) -> Encoded:
        return self._encoded(picture)

    def expand(self, picture: Picture) -> list[int]:
        inputs = self._inputs(picture)
        if _bytes_of(inputs) <= _WAITING_BYTES:
            with self._waiting_lock:
                self._waiting[picture.digest] = inputs
        tokens: list[int] = inputs["input_ids"][0].tolist()
        return tokens

    def _encode(self, picture: Picture) -> Encoded:
        with self._waiting_lock:
            inputs = self._waiting.pop(picture.digest, None)
        inputs = inputs or self._inputs(picture)
        try:
            with self._tower_lock:
                encoded = _on_new_thread(partial(self._tower.encode, inputs))
        except UnsupportedError as error:
            raise WeirError(f"the image cannot be shown to this model: {error}") from None
        except torch.OutOfMemoryError:
            advice = "send a smaller one, or lower the server's kv_cache_gb"
            raise WeirError(
                f"an image needs more memory than the GPU has left; {advice}", code="too_large"
            ) from None
        except torch.AcceleratorError:
            raise
        except Exception as error:  # Mistral's, for one, fails on a picture of a single token.
            raise _refusal(picture, "vision tower", error) from error
        self._alive[id(encoded.features)] = encoded.features.nbytes
        weakref.finalize(encoded.features, self._alive.pop, id(encoded.features))
        return encoded

    def _inputs(self, picture: Picture) -> Mapping[str, Any]:
        image = picture.image
        try:
            with self._processing:
                return _on_new_thread(partial(self._process, image))
        except Exception as error:  # Each processor refuses odd shapes in its own way.
            raise _refusal(picture, "processor", error) from error

    def _process(self, image: Image.Image) -> Mapping[str, Any]:
        text = [self.placeholder]
        return dict(self._processor(images=[image], text=text, add_special_tokens=False, return_tensors="pt"))


def load_encoder(checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> Encoder | None:
    """None for a model without a tower, or with one that cannot be loaded. That is logged."""
    if not (isinstance(checkpoint, FolderCheckpoint) and checkpoint.has_tower and settings.image_cache_gb):
        return None
    part = "processor"
    try:
        config = checkpoint.whole_config()
        processor = load_processor(settings.model, settings.revision, config)
        part = "vision tower"
        tower = Tower(config, checkpoint.whole_tensors(), device)
        part = "processor"
        return Encoder(processor, tower, settings.image_cache_gb * 2**30)
    except Exception as error:  # transformers raises a dozen kinds
        reason = " ".join(str(error).split())
        log.warning(
            "serving text alone, since the %s of %s cannot be loaded: %s", part, settings.model, reason
        )
        return None


def _refusal(picture: Picture, part: str, error: Exception) -> WeirError:
    width, height = picture.image.size
    return WeirError(f"the image has {width} by {height} pixels, and the model's {part} fails on it: {error}")


def _bytes_of(inputs: Mapping[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in inputs.values())


def _on_new_thread(work: Callable[[], T]) -> T:
    """OpenMP keeps a team for each thread that uses it, and spins less while it has more threads than cores.

    A team that outlived the work would therefore slow the engine's steps from then on.
    """
    with ThreadPoolExecutor(1, "weir-vision") as thread:
        return thread.submit(work).result()
