{{- if (.Values.autoscaling).enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "draftgate.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "draftgate.name" . }}}
  minReplicas: {{ .Values.replicas }}
  {{- if lt (int .Values.autoscaling.maxReplicas) (int .Values.replicas) }}
  {{- fail "autoscaling.maxReplicas is below replicas, which is the least number. Raise it." }}
  {{- end }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: draftgate_queue_length}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.queueLength }}}
  behavior:
    # A new replica takes minutes to start, so one is added at a time, and is kept for a while.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: {{ int .Values.autoscaling.scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
