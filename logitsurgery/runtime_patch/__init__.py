"""What runs inside an engine. Imports only the standard library, torch, safetensors and that engine."""
