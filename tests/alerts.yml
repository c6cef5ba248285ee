rule_files:
  - ../sglang_mm_resident/alerts.yml
tests:
  - name: only the server without us is missing
    interval: 1m
    input_series:
      - {series: 'sglang:max_total_num_tokens{instance="ours",tp_rank="0"}', values: 9+0x10}
      - {series: 'sglang:mm_resident_info{instance="ours",version="1"}', values: 1+0x10}
      - {series: 'sglang:max_total_num_tokens{instance="stock",dp_rank="0"}', values: 9+0x10}
      - {series: 'sglang:max_total_num_tokens{instance="stock",dp_rank="1"}', values: 9+0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: MmResidentMissing}
      - eval_time: 10m
        alertname: MmResidentMissing
        exp_alerts:
          - exp_labels: {instance: stock}
            exp_annotations:
              summary: This SGLang server runs without sglang-mm-resident. Check its launch command.

  - name: one request on stock code fires with its reason, and then clears
    interval: 1m
    input_series:
      - {series: 'sglang:mm_resident_media_stock_reasons_total{instance="a",reason="x"}', values: 0+0x4 1+0x30}
      - {series: 'sglang:mm_resident_media_stock_reasons_total{instance="a",reason="y"}', values: 0+0x35}
    alert_rule_test:
      - eval_time: 6m
        alertname: MmResidentMediaOnStockCode
        exp_alerts:
          - exp_labels: {instance: a, reason: x}
            exp_annotations:
              summary: Images or clips go to stock code. The server's log explains the reason.
      - {eval_time: 30m, alertname: MmResidentMediaOnStockCode}

  - name: only a store that often loses what comes back is too small
    interval: 1m
    input_series:
      - {series: 'sglang:mm_resident_media_store_evictions_total{instance="no repeats"}', values: 0+600x90}
      - {series: 'sglang:mm_resident_media_store_hits_total{instance="no repeats"}', values: 0+0x90}
      - {series: 'sglang:mm_resident_media_encoded_again_total{instance="no repeats"}', values: 0+0x90}
      - {series: 'sglang:mm_resident_media_store_hits_total{instance="one repeat"}', values: 0+0x90}
      - {series: 'sglang:mm_resident_media_encoded_again_total{instance="one repeat"}', values: 0+0x64 1+0x25}
      - {series: 'sglang:mm_resident_media_store_hits_total{instance="mostly hits"}', values: 0+600x90}
      - {series: 'sglang:mm_resident_media_encoded_again_total{instance="mostly hits"}', values: 0+30x90}
      - {series: 'sglang:mm_resident_media_store_hits_total{instance="small"}', values: 0+100x90}
      - {series: 'sglang:mm_resident_media_encoded_again_total{instance="small"}', values: 0+30x90}
    alert_rule_test:
      - eval_time: 90m
        alertname: MmResidentStoreTooSmall
        exp_alerts:
          - exp_labels: {instance: small}
            exp_annotations:
              summary: Evicted images are encoded again. Raise SGLANG_MM_RESIDENT_STORE_MB.
