"""A server on loopback with the routes of vLLM or SGLang that training uses, over stock models.

As the real ones do, it keeps answering from what it computed under an adapter's name, or for its
own weights, until it is told to forget.
"""

import json
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from perstep.engine.loading import in_turn

DOWN = "closes the connection"
UNCUT = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}


class Sampler:
    def __init__(self, folder, owner, takes_adapters=True):
        self.folder, self.owner, self.takes_adapters = folder, owner, takes_adapters
        self.loaded, self.most, self._lock = [], 0, threading.Lock()
        self.max_context, self.has_labels, self.is_asleep = None, True, False
        self.before = lambda route, body: None  # it may return an answer, or DOWN
        self.restart()

    def restart(self):
        self.models, self.cache = {"base": self._opened(self.folder)}, {}
        self.source, self.label = self.folder, "default"

    def __enter__(self):
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.sampler, self.url = self, f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, route, body):
        own = {
            "vllm": {
                "/v1/completions": self._completion,
                "/tokenize": self._tokenize,
                "/v1/load_lora_adapter": self._load,
                "/v1/unload_lora_adapter": self._unload,
                "/collective_rpc": lambda body: self._reload(body["kwargs"]["weights_path"]),
                "/reset_prefix_cache": lambda _: self.cache.clear() or {"success": True},
                "/weight_info": self._info,
                "/update_weight_version": lambda body: self._set(label=body["new_version"]),
                "/sleep": lambda _: self._set(is_asleep=True),
                "/wake_up": lambda _: self._set(is_asleep=False),
                "/health": lambda _: "",
            },
            "sglang": {
                "/generate": self._generate,
                "/load_lora_adapter": self._load,
                "/unload_lora_adapter": self._unload,
                "/update_weights_from_disk": self._update,
                "/model_info": self._info,
            },
        }[self.owner] | {"/v1/models": self._cards}
        if route not in own or ("lora" in route and not self.takes_adapters):
            return 404, {"detail": "Not Found"}
        if route in ("/weight_info", "/update_weight_version") and not self.has_labels:
            return 404, {"detail": "Not Found"}
        with self._lock:
            return self.before(route, body) or self._refusal(route, body) or (200, own[route](body))

    def _refusal(self, route, body):
        name = body.get("lora_name") or body.get("lora_path") or body.get("model", "base")
        if self.is_asleep and route.startswith(("/v1/", "/collective_rpc")):
            return 400, {"error": {"message": "Its weights are not on the device."}}
        if route.endswith("/load_lora_adapter"):
            refusal = 400, {"error": {"message": f"{name} has already been loaded."}}
            return refusal if name in self.models else None
        if name not in self.models:
            status = 404 if self.owner == "vllm" else 400
            return status, {"error": {"message": f"The model `{name}` does not exist."}}
        return None

    def _set(self, **values):
        vars(self).update(values)
        return {"success": True}

    def _info(self, _):
        paths = {"model_path": self.source, "tokenizer_path": self.folder}
        return {"weight_version": self.label} | (paths if self.owner == "sglang" else {})

    @cached_property
    def _tokenizer(self):
        return AutoTokenizer.from_pretrained(self.folder)

    def _tokenize(self, body):
        text = body.get("prompt")
        if text is None:
            opens = body.get("add_generation_prompt", True)
            text = self._tokenizer.apply_chat_template(
                body["messages"], add_generation_prompt=opens, tokenize=False
            )
        return {"tokens": self._tokenizer.encode(text, add_special_tokens=False)}

    def _cards(self, _):
        parents = {name: None if name == "base" else "base" for name in self.models}
        card = {"owned_by": self.owner, "max_model_len": self.max_context}
        card |= {"root": self.folder} if self.owner == "vllm" else {}
        return {"data": [card | {"id": n, "parent": p} for n, p in parents.items()]}

    @in_turn()
    def _load(self, body):
        base = AutoModelForCausalLM.from_pretrained(self.folder)
        adapted = PeftModel.from_pretrained(base, body["lora_path"])
        self.models[body["lora_name"]] = adapted.merge_and_unload()
        self.loaded.append(body["lora_name"])
        self.most = max(self.most, len(self.models) - 1)
        return "Success" if self.owner == "vllm" else {"success": True}

    def _unload(self, body):
        del self.models[body["lora_name"]]
        return "Success" if self.owner == "vllm" else {"success": True}

    @in_turn()
    def _opened(self, path):
        return AutoModelForCausalLM.from_pretrained(path)

    def _reload(self, path):
        self.models["base"], self.source = self._opened(path), path
        return {"results": [None]}

    def _update(self, body):
        self._reload(body["model_path"])
        self.label = body["weight_version"]
        self.cache = {} if body["flush_cache"] else self.cache
        return {"success": True}

    @torch.no_grad()
    def _drawn(self, name, ids, asked, most, seed):
        """Yield each id with the log-probs that it was drawn from."""
        assert asked.items() >= UNCUT.items()
        generator, ids = torch.Generator().manual_seed(seed), tuple(ids)
        for _ in range(most):
            if (name, ids) not in self.cache:
                output = self.models[name](torch.tensor([ids]), use_cache=False)
                self.cache[name, ids] = output.logits[0, -1]
            logits = self.cache[name, ids].clone()
            for token, bias in asked.get("logit_bias", {}).items():
                logits[int(token)] += bias
            logprobs = (logits / asked["temperature"]).log_softmax(0)
            ids += (logprobs.exp().multinomial(1, generator=generator).item(),)
            yield ids[-1], logprobs.tolist()
            if ids[-1] in asked.get("stop_token_ids", ()):
                return

    def _completion(self, body):
        given = body["model"], body["prompt"], body, body["max_tokens"], body.get("seed", 0)
        drawn, among = list(self._drawn(*given)), body.get("logprob_token_ids", ())
        logprobs = {
            "token_logprobs": [row[token] for token, row in drawn],
            "top_logprobs": [{f"token_id:{n}": row[n] for n in (t, *among)} for t, row in drawn],
        }
        return {"choices": [{"token_ids": [token for token, _ in drawn], "logprobs": logprobs}]}

    def _generate(self, body):
        asked, among = body["sampling_params"], body.get("token_ids_logprob", ())
        given = body["input_ids"], asked, asked["max_new_tokens"], asked["sampling_seed"]
        drawn = list(self._drawn(body.get("lora_path", "base"), *given))
        found = {"output_token_logprobs": [[row[token], token, None] for token, row in drawn]}
        if among:
            rows = [[[row[n], n, None] for n in among] for _, row in drawn]
            found["output_token_ids_logprobs"] = rows
        return {"meta_info": found}


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        answered = self.server.sampler.answer(self.path.partition("?")[0], json.loads(body or "{}"))
        if answered == DOWN:
            return
        status, answer = answered
        raw = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(raw)))
        self.end_headers()
        self.wfile.write(raw)

    do_GET = do_POST

    def log_message(self, *_):
        pass
