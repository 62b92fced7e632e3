apiVersion: apps/v1
kind: Deployment
metadata:
  name: corral
spec:
  # The first start of each pod downloads its models.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      app.kubernetes.io/name: corral
  template:
    metadata:
      labels:
        app.kubernetes.io/name: corral
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The preStop pause, then server.drain_timeout, then time for the workers to stop.
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: corral
          image: corral:cpu
          ports:
            - name: http
              containerPort: 8000
          env:
            - name: CORRAL_CONFIG
              value: /etc/corral/corral.toml
            - name: CORRAL_API_KEY
              valueFrom:
                secretKeyRef: {name: corral, key: api-key}
            - name: CORRAL_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: corral, key: admin-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: corral, key: hf-token, optional: true}
          resources:
            # Corral sizes its threads and its pool from the limits, so keep them set.
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              # Lets the service stop sending requests before Corral starts refusing them.
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/corral, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: corral
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
