"""A real HTTP server that stands in for Kubernetes, and rtj's real client of it."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio import client

from rtj.kube.async_client import AsyncClient


@asynccontextmanager
async def answering(handler):
    async with RawTestServer(handler) as server:
        configuration = client.Configuration(host=str(server.make_url("")), api_key={"BearerToken": "Bearer ours"})
        configuration.client_session_kwargs = {"trust_env": False}
        async with client.ApiClient(configuration) as api:
            yield AsyncClient(api)


def in_turn(*answers):
    """Return a handler that gives each answer once, and the requests that it has had. An answer may be a handler."""
    requests, left = [], list(answers)

    async def handler(request):
        requests.append(request)
        answer = left.pop(0)
        if callable(answer):
            return await answer(request)
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)

    return handler, requests


def refusal(code, **headers):
    return web.json_response({"message": f"refused with {code}"}, status=code, headers=headers)
