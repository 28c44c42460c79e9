"""Files in, validated graphs out."""
