"""Changes to running pods' labels and annotations."""

from collections.abc import Iterable

from rtj.api import names
from rtj.api.model import Json
from rtj.cluster.pods import Pod
from rtj.control import kube
from rtj.control.cache import Cache


class PodPatches:
    def __init__(self, api: kube.Kube, cache: Cache, operator_ca: str) -> None:
        self._api, self._stores, self._ca = api, (cache.pods, cache.groups.guests), operator_ca

    async def patch(self, pod: Pod, **metadata: Json) -> None:
        patch = {"metadata": {"uid": pod.uid, **metadata}}
        try:
            body = await self._api.request("PATCH", kube.within(pod.namespace, kube.PODS, pod.name), patch)
        except kube.ApiError as error:
            if error.code != 404:
                raise
            body = None
        for store in self._stores:
            if body:
                store.put(body)
            else:
                store.remove(pod.uid)

    async def hand_over_ca(self, pods: Iterable[Pod]) -> None:
        """After a rotation, or a new install. The sidecar reads the CA from this annotation."""
        distrustful = [pod for pod in pods if pod.operator_ca != self._ca and not pod.all_ended]
        annotations = {names.OPERATOR_CA_ANNOTATION: self._ca}
        await kube.for_each(distrustful, lambda pod: self.patch(pod, annotations=annotations))
