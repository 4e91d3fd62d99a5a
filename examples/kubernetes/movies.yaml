# One model on one pod. Give it your own image, URL, sizes, and a way to read the bucket.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: movies
spec:
  serviceName: movies
  replicas: 1
  selector:
    matchLabels: {app: movies}
  template:
    metadata:
      labels: {app: movies}
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: deploy
          image: tierserve
          args: [deploy, "s3://models/movies", --to, /data/movies]
          securityContext: &restricted
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &volumes
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: serve
          image: tierserve
          args:
            - serve
            - /data/movies
            - --server=granian
            - --workers=2
            - --host=0.0.0.0
            - --port=8080
            - --metrics-host=0.0.0.0
            - --metrics-port=8082
            - --log-format=json
          envFrom:
            - secretRef: {name: movies-keys}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 8082}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
          resources:
            # RAM shards lie in the page cache, which counts towards the limit.
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: *restricted
          volumeMounts: *volumes
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: movies
spec:
  selector: {app: movies}
  ports:
    - {name: http, port: 8080}
