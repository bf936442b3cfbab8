# Records every node all the time, keeps the newest traces on it, and sends profiles to a collector.
# docs/guide/fleet.md says how to build the image.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stackloom
  labels:
    app.kubernetes.io/name: stackloom
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stackloom
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stackloom
    spec:
      # Without this it would see no process but its own.
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: stackloom
          image: registry.example.com/stackloom:0.1.0
          command: [stackloom]
          args:
            - start
            - node
            - --foreground
            - --system
            - --capture=kernel
            - --profile=Default.Light
            - --rotate=60
            - --keep=2000
            - --output=/var/lib/stackloom
            - --push
            - --label=host.name=$(NODE_NAME)
            - --label=k8s.node.name=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://otel-collector:4318
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef:
                  name: stackloom
                  key: headers
                  optional: true
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 50m
              memory: 200Mi
            limits:
              memory: 1Gi
          volumeMounts:
            - name: traces
              mountPath: /var/lib/stackloom
      volumes:
        - name: traces
          hostPath:
            path: /var/lib/stackloom
            type: DirectoryOrCreate
