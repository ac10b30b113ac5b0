apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftgate.metadata" . | nindent 2 }}
spec:
  {{- if not (.Values.autoscaling).enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "draftgate.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- list .Values.podLabels (include "draftgate.labels" . | fromYaml) | include "draftgate.merged" | trim | nindent 8 }}
      annotations:
        {{- list .Values.podAnnotations (dict "checksum/deployment" (toJson .Values.deployment | sha256sum)) | include "draftgate.merged" | trim | nindent 8 }}
    spec:
      # The last 30 s are for the engine to free the GPU.
      terminationGracePeriodSeconds: {{ add .Values.unlistSeconds .Values.drainSeconds 30 }}
      {{- include "draftgate.pod" . | nindent 6 }}
      containers:
        - name: gateway
          {{- include "draftgate.container" . | nindent 10 }}
          args:
            - --config=/etc/draftgate/config/deployment.yaml
            - --shutdown-timeout={{ int .Values.drainSeconds }}
            - --disable-access-log-for-endpoints=/health,/ready,/metrics
            {{- if .Values.noAuth }}
            - --no-auth
            {{- end }}
            {{- with include "draftgate.ownLearnFolder" . }}
            - --learn={{ . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          # Not /health, which answers while the model loads: /ready also catches a load that hangs.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.unlistSeconds | quote }}]
