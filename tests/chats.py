"""Tiny tokenizers, and chat templates that each have the habits of one family's."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<image>", AddedToken("<|end|>", rstrip=True, special=True)]
CORPUS = ["system user assistant\nWhat is this? It is a red square.\n\nWhy? So. Be brief. [INST] [/INST] 12 <think>"]
RARE = "é猫?!:|<>_/USERAHhkdgnpvwxyzfjq"

EACH = "{% for m in messages %}"
ASK = "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}"
TEMPLATES = {
    "chatml": EACH + CHATML_TURN + ASK,
    "dated": "<s>{{ strftime_now('%Y') }}" + EACH + CHATML_TURN.replace("m.content", "m.content | trim") + ASK,
    "strict": (  # no system turns, and the others must alternate
        EACH + "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 is even) }}"
        + CHATML_TURN + ASK
    ),
    "brackets": (  # leaves system turns out, and puts blanks around an answer
        "<s>" + EACH + "{{ '[INST] ' ~ m.content ~ ' [/INST]' if m.role == 'user' }}"
        "{{ ' ' ~ m.content.strip() ~ ' </s>' if m.role == 'assistant' }}{% endfor %}"
    ),
    "stripping": (  # its end token swallows the line feed, and the whole has one more
        EACH + "<|im_start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\n' }}" + ASK
        + "{{ '</s>' if not add_generation_prompt }}"
    ),
    "thinking": (  # only the last answer keeps its thoughts, and gets empty ones if it has none
        EACH + "<|im_start|>{{ m.role }}\n"
        "{{ '<think></think>' if loop.last and m.role == 'assistant' and '<think>' not in m.content }}"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{{ '\n' }}" + ASK
    ),
}  # fmt: skip


def tokenizer_of(kind="bytes", template=None):
    """`bytes` works like GPT-2's. `pieces` works like Llama 2's: it adds a BOS, and a blank before a text's start."""
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        steps = [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*RARE, *map(chr, range(33, 127)), *map(chr, range(0x400, 0x4A0))]
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
