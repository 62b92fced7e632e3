apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml

# The generated name changes with the file, so an edit rolls the pods.
configMapGenerator:
  - name: corral
    files: [corral.toml]
