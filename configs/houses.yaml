# Listing photos by room. Paths are relative to this file.
data:
  source: ../data/houses/labels.csv
  group: listing
export:
  precisions: [fp32, fp16, int8]
