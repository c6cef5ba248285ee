# Prometheus alerts for servers started with --enable-metrics. List this file under rule_files.
groups:
  - name: sglang-mm-resident
    rules:
      - alert: MmResidentMissing
        expr: max by (instance) (sglang:max_total_num_tokens) unless on (instance) sglang:mm_resident_info
        for: 5m
        annotations:
          summary: This SGLang server runs without sglang-mm-resident. Check its launch command.

      - alert: MmResidentMediaOnStockCode
        expr: sum by (instance, reason) (rate(sglang:mm_resident_media_stock_reasons_total[10m])) > 0
        annotations:
          summary: Images or clips go to stock code. The server's log explains the reason.

      # Evictions alone mean nothing: traffic that never repeats an image evicts for ever.
      - alert: MmResidentStoreTooSmall
        expr: >
          sum by (instance) (rate(sglang:mm_resident_media_encoded_again_total[30m]))
          > clamp_min(sum by (instance) (rate(sglang:mm_resident_media_store_hits_total[30m])) / 10, 1 / 60)
        for: 15m
        annotations:
          summary: Evicted images are encoded again. Raise SGLANG_MM_RESIDENT_STORE_MB.
