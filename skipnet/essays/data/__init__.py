"""Tables in, checked essays out, and scored tables back."""
