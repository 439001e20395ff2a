"""Image files, templates in the manner of each family, and a stand-in for a model's vision."""

import base64
import io
from functools import cache

from PIL import Image

from tests.decoder.prompt.models import SMOL2
from tests.formats.models import folder_for
from weir_decoder.backends.protocol import BackendInfo
from weir_decoder.backends.scripted import ScriptedBackend
from weir_decoder.decoder import Decoder
from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_protocol.errors import WeirError
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

PLACEHOLDER = "<|image|>"
# The first line only names tokens, for the tokenizer to have them.
_HEAD = """{# <|soft|> <|edge|> <|image|> #}
{%- macro shown(content, images=true) %}
{%- if content is string %}STRING
{%- else %}{% for part in content %}
{%- if part.type == 'text' %}{{ part.text TRIM }}{% elif images %}IMAGE{% endif %}
{%- endfor %}{% endif %}
{%- endmacro %}"""
_TURNS = """{% for m in messages %}<|im_start|>{{ m.role + '\n' + shown(m.content) }}<|im_end|>{{ '\n' }}
{%- endfor %}"""
_TURNS_WITH_TOOLS = """{% if tools %}<|im_start|>system {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' + shown(m.content, SHOWN) }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ '\n' + call.function | tojson + '\n' }}</tool_call>
{%- endfor -%}
<|im_end|>{{ '\n' }}{% endfor %}"""
_END = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"


def _template(turns=_TURNS, image=PLACEHOLDER, trim="", string="{{ content }}", shown="true"):
    head = _HEAD.replace("IMAGE", image).replace("TRIM", trim).replace("STRING", string)
    return head + turns.replace("SHOWN", shown) + _END


_FRAMED = f"<|vision_start|>{PLACEHOLDER}<|vision_end|>"
TEMPLATES = {
    "only parts": _template(string=""),
    "trims its parts": _template(trim="| trim"),
    "images in results": _template(_TURNS_WITH_TOOLS, _FRAMED),
    "no images in results": _template(_TURNS_WITH_TOOLS, _FRAMED, shown="m.role == 'user'"),
    "image first": _template(
        _TURNS.replace(
            "m.content", "m.content if m.content is string else m.content | sort(attribute='type')"
        )
    ),
}


class StandIn:
    """An image is one soft token for each pixel of its width, between blank lines as in Gemma 3."""

    placeholder = PLACEHOLDER

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.encoded = []

    @staticmethod
    def text(width):
        return f"\n\n<|edge|>{'<|soft|>' * width}<|edge|>\n\n"

    def expand(self, picture):
        return self.tokenizer.encode(self.text(picture.image.width), add_special_tokens=False)

    def missing(self, pictures):
        return [each for each in pictures if each not in self.encoded]

    def encode(self, picture):
        if picture.pixels == 1:
            raise WeirError("the image is too small")
        self.encoded.append(picture)
        return picture.image.width


@cache
def decoder(template="images in results", context=2048, **settings):
    folder = str(folder_for(TEMPLATES[template], SMOL2))
    backend = ScriptedBackend(BackendInfo(None, context, {}))
    backend.vision = StandIn(load_tokenizer(folder))
    return Decoder(read_settings({"model": folder, **settings}), backend)


def request(*messages, **options):
    return Request(messages=list(messages), options=read_options(options))


def saved(image, kind="PNG", **how):
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def png(width=3, height=2, colour="red"):
    return saved(Image.new("RGB", (width, height), colour))


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def image(source):
    """A part with a URL, a file's bytes, or an image of this width."""
    source = png(source) if isinstance(source, int) else source
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else data_url(source)},
    }


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def called(*results):
    """A question, one call for each of these results, and the results."""
    function = {"name": "look", "arguments": {}}
    calls = [{"id": f"c{at}", "type": "function", "function": function} for at in range(len(results))]
    answers = [{"role": "tool", "tool_call_id": f"c{at}", "content": each} for at, each in enumerate(results)]
    return [user(text("Look.")), {"role": "assistant", "content": "", "tool_calls": calls}, *answers]
