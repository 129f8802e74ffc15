apiVersion: v2
name: daqmill
description: Event building, triggering and reconstruction for physics data acquisition
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
