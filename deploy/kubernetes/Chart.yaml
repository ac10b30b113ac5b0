apiVersion: v2
name: draftgate
description: An OpenAI-compatible gateway for speculative decoding on vLLM
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
