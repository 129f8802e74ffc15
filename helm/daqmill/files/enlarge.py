"""The hook that enlarges volumes. Its arguments are the namespace, and each CLAIM=SIZE."""

import json
import sys

from kubernetes import client, config
from kubernetes.utils import parse_quantity

if __name__ == "__main__":
    config.load_incluster_config()
    api, namespace = client.CoreV1Api(), sys.argv[1]
    for name, size in (argument.split("=") for argument in sys.argv[2:]):
        claim = api.read_namespaced_persistent_volume_claim(name, namespace)
        present = claim.spec.resources.requests["storage"]
        if parse_quantity(size) <= parse_quantity(present):
            print(f"The volume {name} keeps its {present}, because a volume cannot shrink.")
            continue
        try:
            change = {"spec": {"resources": {"requests": {"storage": size}}}}
            api.patch_namespaced_persistent_volume_claim(name, namespace, change)
        except client.ApiException as error:
            sys.exit(
                f"The volume {name} cannot grow from {present} to {size}: "
                f"{json.loads(error.body)['message']}. Copy its files to a larger claim, and "
                "install the chart again with that as its storage.existingClaim."
            )
        print(f"The volume {name} grows from {present} to {size}.")
