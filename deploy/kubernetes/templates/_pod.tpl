{{- /* What a gateway's pod and that of the job for `tune` have in common. */ -}}
{{- define "draftgate.pod" -}}
{{- $apiKeySecret := include "draftgate.apiKeySecret" . -}}
{{- $dataClaim := include "draftgate.dataClaim" . -}}
automountServiceAccountToken: {{ (.Values.serviceAccount).automountToken | default false }}
{{- with include "draftgate.serviceAccount" . }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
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
  {{- range .Values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{- /* The same for their containers. */ -}}
{{- define "draftgate.container" -}}
{{- $apiKeySecret := include "draftgate.apiKeySecret" . -}}
{{- $dataClaim := include "draftgate.dataClaim" . -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default (include "draftgate.tag" .)) | quote }}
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
{{- with .Values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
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
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{- define "draftgate.serviceAccount" -}}
{{- with .Values.serviceAccount }}{{ .name | default (.create | ternary (include "draftgate.name" $) "") }}{{ end -}}
{{- end -}}

{{- /* Given the user's labels or annotations, and then the chart's own, which win. Each is text. */ -}}
{{- define "draftgate.merged" -}}
{{- range $name, $value := merge (dict) (last .) (first . | default dict) }}
{{ quote $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end -}}
{{- end -}}
