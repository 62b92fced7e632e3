apiVersion: v1
kind: Service
metadata:
  name: corral
spec:
  selector:
    app.kubernetes.io/name: corral
  ports:
    - name: http
      port: 8000
      targetPort: http
