# The metric comes through prometheus-adapter, which needs this rule:
#   - seriesQuery: corral_pool_requests_waiting{namespace!="",pod!=""}
#     resources:
#       overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
#     metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: corral
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: corral
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric:
          name: corral_pool_requests_waiting
        target:
          type: AverageValue
          averageValue: "5"
  behavior:
    scaleDown:
      # An empty queue does not show that one pod fewer would cope, so shrink slowly.
      stabilizationWindowSeconds: 900
      policies:
        - type: Pods
          value: 1
          periodSeconds: 600
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: corral
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: corral
