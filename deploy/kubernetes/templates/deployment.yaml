{{- $apiKeySecret := include "draftgate.apiKeySecret" . -}}
{{- $dataClaim := include "draftgate.dataClaim" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftgate.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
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
        {{- include "draftgate.labels" . | nindent 8 }}
      annotations:
        checksum/deployment: {{ toJson .Values.deployment | sha256sum }}
    spec:
      # The last 30 s are for the engine to free the GPU.
      terminationGracePeriodSeconds: {{ add .Values.unlistSeconds .Values.drainSeconds 30 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: {{ toJson .Values.gpus.groups }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: gateway
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default (include "draftgate.tag" .)) | quote }}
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
          env:
            - {name: DRAFTGATE_HOST, value: 0.0.0.0}
            - {name: DRAFTGATE_PORT, value: "8000"}
            - {name: DRAFTGATE_PUBLISHED_ON, value: 0.0.0.0}
            - {name: DRAFTGATE_METRICS_KEY_FILE, value: /etc/draftgate/metrics-key/key}
            - {name: VLLM_ENGINE_READY_TIMEOUT_S, value: {{ int .Values.startSeconds | quote }}}
            {{- if $apiKeySecret }}
            - {name: DRAFTGATE_API_KEY_FILE, value: /etc/draftgate/secret/keys}
            {{- end }}
            {{- with .Values.adminKeySecret }}
            - name: DRAFTGATE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: key}
            {{- end }}
            {{- with .Values.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- range $name, $value := .Values.environment }}
            {{- /* Helm reads a large number as a float, and would print 1e+06. */}}
            - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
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
          {{- $resources := deepCopy .Values.resources }}
          {{- if .Values.gpus.count }}
          {{- $resources = merge $resources (dict "limits" (dict .Values.gpus.resource .Values.gpus.count)) }}
          {{- end }}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/draftgate/config, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: metrics-key, mountPath: /etc/draftgate/metrics-key, readOnly: true}
            {{- if $apiKeySecret }}
            - {name: keys, mountPath: /etc/draftgate/secret, readOnly: true}
            {{- end }}
            {{- if $dataClaim }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- range $setting, $kept := dict "record" "traffic" "learn" "learnt" }}
            {{- $folder := include "draftgate.dataFolder" (list $ $setting) }}
            {{- if and $folder (not (regexMatch "^/data(/|$)" $folder)) }}
            # This folder would end with the pod, so it is /data/{{ $kept }} under another name.
            - {name: data, mountPath: {{ quote $folder }}, subPath: {{ $kept }}}
            {{- end }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "draftgate.name" . }}}
        - name: models
          {{- with .Values.modelsClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: cache
          {{- with .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}
        - name: metrics-key
          secret:
            secretName: {{ include "draftgate.metricsKeySecret" . | quote }}
            items: [{key: key, path: key}]
        {{- with $apiKeySecret }}
        - name: keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $dataClaim }}
        - name: data
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
