"""The redactor replaces secrets and names, and leaves the rest of an error message alone."""

import pytest

from shardmend.doctor.report.redaction import Redactor

KEY = "Zq81" + "xW7p" * 7
"""Built here, so that no scanner takes this file for a leak."""


def redact(*texts):
    return list(map(Redactor(texts).redact, texts))


@pytest.mark.parametrize(
    "form",
    [
        *(prefix + "{}" for prefix in ("hf_", "ghp_", "github_pat_", "sk-proj-", "glpat-", "xoxb-", "AIza", "a\\nhf_")),
        "eyJhbGciOiJIUzI1NiJ9.{0}.{0}",
        "export WANDB_API_KEY={}",
        "AWS_SECRET_ACCESS_KEY='{} {}'".replace("{}", "{0}"),
        '{{"hub_token": "{}", "seed": 1}}',
        '{{\\"apiKey\\": \\"{}\\"}}',
        "environ({{'DB_PASSWORD': '{}'}})",
        'os.environ["HF_TOKEN"] = "{}"',
        "  password: two words {}",
        '"api_keys": ["{}"]',
        'HF_TOKEN="${{HF_TOKEN:-{}}}"',
        'hub_token: str = "{}"',
        "client_secret: >-\n  {}",
        "- name: HF_TOKEN\n  value: {}",
        "python train.py --hf-token {} --lr 1",
        "--wandb_key \\\n   {}",
        "['train.py', '--api_key', '{}']",
        "Namespace(lr=1, use_auth_token='{}')",
        "hub_token ................ {}",
        "ENV OPENAI_KEY {}",
        "postgres://bob:{}@db/x",
        "https://bob:a/b{}@proxy:80",
        "git clone https://{}@github.com/a/b",
        "GET /a?sv=1&sig={}&se=2",
        "?X-Amz-Credential={}",
        "AccountName=a;AccountKey={}==;",
        "Authorization: Bearer {}",
        "-H 'authorization: {}'",
        "headers={{'X-Api-Key': '{}'}}",
        "Cookie: session={}",
        "wandb login --relogin {}",
        "wandb.login(key='{}')",
        "curl -u bob:{} x",
        "docker login -u a -p {}",
        "machine a login bob password {}",
        "https://hooks.slack.com/services/T0/B0/{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{0}\n{0}\n-----END RSA PRIVATE KEY-----",
        "token=\x1b[1m{}\x1b[0m",
        "Using API key {} for the upload",
        "Invalid token passed: {}",
        "the password is {}",
        "aws configure set aws_secret_access_key a/{}",
        '{{"key": "{}"}}',
        "db_pass: {}",
        "--pw {}",
        'echo "{}" | docker login --password-stdin',
        "<password>{}</password>",
    ],
)
def test_a_secret_is_replaced(form):
    (text,) = redact(form.format(KEY))
    assert "SECRET-1" in text
    assert "xW7p" not in text


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("login failed for ann/Summer2024!", "Summer"),
        ("sig 2Yhv4RNw2m+ayllz4i/qxz955Oop9gJNlaEtq3z/x1w= is stale", "2Yhv"),
        ("mail jo.doe+gpu@uni-x.ac.uk now", "doe"),
        ('File "/home/jdoe/a.py", in /tmp/jdoe_run/x', "jdoe"),
        ("/Users/jdoe/a", "jdoe"),
        (r"C:\\Users\\Jo Doe\\a.py", "Doe"),
        ("/scratch/jdoe/run", "jdoe"),
        ("/home/józef/a", "zef"),
        ("USER=jdoe", "jdoe"),
        ("jdoe@login-3:~$ ls", "jdoe"),
        ("  host      : nid0042.hpc.example", "nid0042"),
        ("dgx-a7:311:390 [0] NCCL INFO", "dgx-a7"),
        ("srun: error: cn-g009: task 1: Killed, as on cn-g010 and cn-g[011-014]", "cn-g"),
        ("'--master_addr=kestrel' then kestrel failed", "kestrel"),
        ("tcp://trainer-0.svc.cluster.local:29500", "trainer-0"),
        ("see wiki.acme-labs.com.", "acme"),
        ("peer [10.4.0.18]:4411", "10.4"),
        ("192.168.7.3: Traceback", "192.168"),
        ("at 172.16.0.9.", "172.16"),
        ("[2001:db8::8a2e:7334]:29500", "db8"),
        ("fe80::1ff:fe23:4567:890a%eth0<0>", "fe23"),
        ("::ffff:10.1.2.3", "10.1"),
        ("::ffff:c0a8:101", "c0a8"),
        ("logs/worker_10.9.8.7.log", "9.8"),
        ("logs/gpu-a100-07.out", "a100"),
        ("nccl 10.0.0.7", "10.0"),
        ("cuda: 3.91.20.7:29500", "3.91"),
        ("logged in with " + "3f9a" * 10, "3f9a"),
        *(
            (f"{home}/jdoe/a", "jdoe")
            for home in ("/home/users", "/home/mila/j", "/home/ad.acme.com", "/work", "/data")
        ),
        ("/Users/Jo Doe/a.py", "Doe"),
        ("#SBATCH --mail-user=jdoe", "jdoe"),
        ("View run at https://wandb.ai/jdoe/llm/runs/a1", "jdoe"),
        ("ssh jdoe@bastion", "bastion"),
        ("SLURM_NODELIST=aa01,kestrel-l0[1-4]g2", "kestrel"),
        ("WORLD INFO DICT: {'aa': [0, 1], 'kestrel': [0]}", "kestrel"),
        ("--world_info=eyJub2RlQSI6IFswXX0=", "ub2R"),
        ("[kestrel:12345] *** Process received signal ***", "kestrel"),
        ("The node 'kestrel-77_4411_0' has failed", "kestrel"),
        ("Connection closed by remote peer kestrel-04<55412>", "kestrel"),
        ("runs/Jan07_10-00-00_kestrel/a", "kestrel"),
        ("events.out.tfevents.1700000000.kestrel.1234.0", "kestrel"),
        ("lost gpu-node-17", "node-17"),
        ("trainer.acme.de:29500 refused", "acme"),
    ],
)
def test_an_identity_is_replaced(text, name):
    assert name not in redact(text)[0]


@pytest.mark.parametrize(
    "text",
    [
        "torch 2.4.1+cu121, NCCL version 2.21.5.1, Driver Version: 535.104.05, cudnn 8.9.2.26",
        "nvidia-curand-cu12==10.3.2.106\nnvidia-cublas-cu12     12.1.3.1\nlibcudnn.so.9.1.0.70",
        "nvcc 12.4.1.0, deepspeed     0.14.4.1, flash-attn 2.5.9.1, /usr/local/cuda-12.4.1.0, /opt/nccl/2.18.5.1/lib",
        "/home/deepspeed/venv/deepspeed/runtime/engine.py, /home/train/train.py, /data/checkpoints/run1",
        "forward_pass: 0.31, Missing key model_layers_0_self_attn_q_proj, running on cuda0",
        "[rank3]: [engine.py:1256] node_rank=1, on host memory",
        "[2025-01-07 10:00:01,000] 12:30:45 c10::Error std::bad_alloc x[1::2] 127.0.0.1 0.0.0.0 localhost ::1",
        '"pad_token": "<pad>", "eos_token": "</s>", "bos_token_id": 1, max_new_tokens=20, tokenizer=gpt2',
        "hub_token=None, token=$HF_TOKEN, use_auth_token=True, token=args.token, HF_TOKEN is not set",
        "host: mem_available=0.2G, copied to host: logits of one batch",
        "KeyError: 'lm_head.weight', key=model.norm.weight, Missing key: a.b",
        "undefined symbol: _ZN3c104cuda9SetDeviceEab, at 0x7f3a2c1d4e50, lr 9.968338610231629e-06",
        "GPTNeoXForCausalLM, Qwen2VLDecoderLayer, Qwen/Qwen3-30B-A3B-FP8, CUBLAS_STATUS_NOT_SUPPORTED, cublasGemmEx",
        "Max retries exceeded with url: /gpt2/resolve/main/config.json (Caused by a timeout)",
        "in hf_hub_download, hf_raise_for_status, self.net, torch.distributed.local, y = x@w, recall@10",
        "See https://pytorch.org/docs/stable/elastic/errors.html and https://github.com/a/b/issues/1",
        "/home/user/venv/lib/python3.12/site-packages/torch/nn/modules/module.py commit " + "3f9a" * 10,
    ],
)
def test_text_without_secrets_or_names_is_unchanged(text):
    assert redact(text) == [text]


def test_placeholders_are_the_same_everywhere_and_distinguish_hosts():
    texts = redact("host: gpu-7.lab.edu", f"gpu-8 lost gpu-7, with {KEY}", f"token={KEY}", "10.0.0.1 10.0.0.2 10.0.0.1")
    assert texts == ["host: HOST-1", "HOST-2 lost HOST-1, with SECRET-1", "token=SECRET-1", "IP-1 IP-2 IP-1"]


def test_the_credentials_of_a_url_are_not_an_email_address():
    assert redact("https://bob:p@ss@proxy.acme.com:3128") == ["https://SECRET-1@HOST-1:3128"]


def test_a_secret_that_a_message_truncated_is_replaced():
    assert "Zq81" not in redact(f"ftp://bob:{KEY}@a", f"It says ftp://bob:{KEY[:9]}...")[1]


@pytest.mark.parametrize(
    "unit",
    [
        "host: a1,",
        "key a ",
        "node a1[1]",
        "a",
        "a.",
        "1.",
        "a@",
        "://a",
        "token=",
        "token='",
        "/home/",
        "fe80:",
        " ",
        "eyJ",
        "a-",
        "curl ",
        "a... ",
    ],
)
def test_a_secret_after_a_long_repetition_is_replaced(unit):
    [text] = redact(unit * (30_000 // len(unit)) + f"\nexport WANDB_API_KEY={KEY}\n")
    assert KEY not in text
    assert "\nexport WANDB_API_KEY=SECRET-" in text
