# kubectl create secret generic weir --from-literal=api-key=KEY
# kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/replicas.yaml
  - kubernetes/balancer.yaml

images:
  # Build the Dockerfile, push the image, and name it here.
  - name: triton-weir
    newName: triton-weir
    newTag: 0.1.0

configMapGenerator:
  - name: weir-haproxy
    files: [haproxy.cfg]
  # Any setting, as WEIR_<NAME>. A change rolls the replicas.
  - name: weir-settings
    literals:
      - WEIR_MODEL=HuggingFaceTB/SmolLM3-3B
      - WEIR_DRAIN_S=120
