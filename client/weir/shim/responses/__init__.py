"""OpenAI's /v1/responses, without stored state."""

from weir.shim.api import Api, Call, Job
from weir.shim.openai import error_body
from weir.shim.responses.reply import ResponseReply
from weir.shim.responses.request import read_request


def translate(call: Call) -> Job:
    messages, options, toolbox = read_request(call.body, call.names, call.limits)
    return Job([messages], options, ResponseReply(call, options, toolbox))


API = Api(translate, error_body)
