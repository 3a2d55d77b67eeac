---
base: lua51
globals:
  vim:
    any: true
  bit:
    any: true
  # Any value can be thrown, and an assertion needs no message.
  error:
    args:
      - type: any
      - type: number
        required: false
  assert:
    args:
      - type: any
      - type: string
        required: false
