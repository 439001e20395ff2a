"""Anthropic's /v1/messages."""

from weir.shim.api import Api, Call, Job, event
from weir.shim.messages.reply import MessageReply, error_body
from weir.shim.messages.request import read_request


def translate(call: Call) -> Job:
    messages, options = read_request(call.body, call.names, call.limits)
    return Job([messages], options, MessageReply(call, options))


API = Api(translate, error_body, ping=b": ping\n" + event({"type": "ping"}))
