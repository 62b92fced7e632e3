apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base]

images:
  - name: corral
    newTag: cuda

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: corral
      spec:
        strategy:
          # With no spare GPU, a new pod can start only when an old one has gone.
          rollingUpdate: {maxUnavailable: 1}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: corral
                resources:
                  requests: {nvidia.com/gpu: "1"}
                  limits: {nvidia.com/gpu: "1"}
