# One pod whose /data lasts, and with it the stored keys, usage, batches and downloads.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# For a GPU, name ../cuda or ../rocm in place of ../base.
resources: [../base, volume.yaml]

patches:
  # Pods cannot share the database, so there is never a second one, even during a rollout.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata:
        name: corral
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: corral
      spec:
        replicas: 1
        strategy: {type: Recreate, rollingUpdate: null}
        template:
          spec:
            # Otherwise each start opens the private files to the group again.
            securityContext: {fsGroupChangePolicy: OnRootMismatch}
            volumes:
              - name: data
                emptyDir: null
                persistentVolumeClaim: {claimName: corral}
