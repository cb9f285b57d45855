from importlib.util import find_spec

collect_ignore_glob = [f"test_{server}*.py" for server in ("vllm", "sglang") if find_spec(server) is None]
