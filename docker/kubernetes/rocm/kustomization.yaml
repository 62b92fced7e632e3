apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base]

images:
  - name: corral
    newTag: rocm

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
            securityContext:
              # The video and render groups of your nodes: ls -ln /dev/kfd /dev/dri
              supplementalGroups: [44, 110]
            tolerations:
              - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: corral
                resources:
                  requests: {amd.com/gpu: "1"}
                  limits: {amd.com/gpu: "1"}
