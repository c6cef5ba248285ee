"""How each maker's models spell a chat, and a made-up tokenizer that knows those tokens."""

import itertools
import string
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spelling:
    pad: str
    end: str
    others: tuple[str, ...]  # the rest of the special tokens
    ids: dict[str, str]  # config.json holds each one's number as NAME_token_id
    image: str
    video: str
    before: str  # this and the next two are Jinja: they surround each message, and end the chat
    after: str
    cue: str

    @property
    def special_tokens(self) -> list[str]:
        return [self.pad, *self.others]

    @property
    def chat_template(self) -> str:
        return (
            "{% for message in messages %}" + self.before + "{% if message.content is string %}"
            "{{ message.content }}{% else %}{% for part in message.content %}"
            "{% if part.type in ('image', 'image_url') %}" + self.image + "{% elif part.type in "
            "('video', 'video_url') %}" + self.video + "{% else %}{{ part.text }}{% endif %}"
            "{% endfor %}{% endif %}" + self.after + "{% endfor %}"
            "{% if add_generation_prompt %}" + self.cue + "{% endif %}"
        )

    def tokenizer(self, size: int = 0) -> Any:
        """A token a byte, filled up to `size` with made-up words that encode as one token each."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        letters = (
            w for n in range(1, 5) for w in itertools.product(string.ascii_letters, repeat=n)
        )
        count = max(0, size - len(alphabet) - len(self.special_tokens))
        words = ["Ġ" + "".join(word) for word in itertools.islice(letters, count)]  # Ġ: a space
        vocabulary = {token: index for index, token in enumerate(alphabet + words)}
        bpe = Tokenizer(models.BPE(vocabulary, merges=[(word[:-1], word[-1]) for word in words]))
        bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=bool(words))
        bpe.decoder = decoders.ByteLevel()
        return self.wrap(bpe)

    def wrap(self, bpe: Any, opening: str = "") -> Any:
        """Transformers' tokenizer around `bpe`, with our tokens. `opening` starts each chat."""
        import transformers  # not at the top: the table of shapes is read without it

        bpe.add_special_tokens(self.special_tokens)
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=bpe,
            eos_token=self.end,
            pad_token=self.pad,
            image_token=self.ids["image"],
            extra_special_tokens=self.special_tokens,  # or a load generator would draw them as text
            chat_template=opening + self.chat_template,
        )


def _marked(names: str) -> tuple[str, ...]:
    return tuple(f"<|{name}|>" for name in names.split())


def _ids(**names: str) -> dict[str, str]:
    return {key: f"<|{name}|>" for key, name in names.items()}


QWEN = Spelling(
    pad="<|endoftext|>",
    end="<|im_end|>",
    others=_marked("im_start im_end vision_start vision_end vision_pad image_pad video_pad"),
    ids=_ids(
        image="image_pad", video="video_pad", vision_start="vision_start", vision_end="vision_end"
    ),
    image="<|vision_start|><|image_pad|><|vision_end|>",
    video="<|vision_start|><|video_pad|><|vision_end|>",
    before="<|im_start|>{{ message.role }}\n",
    after="<|im_end|>\n",
    cue="<|im_start|>assistant\n",
)
GLM = Spelling(
    pad="<|endoftext|>",
    end="<|user|>",
    others=(
        "[gMASK]",
        "<sop>",
        *_marked("system user assistant image video"),
        *_marked("begin_of_image end_of_image begin_of_video end_of_video"),
    ),
    ids=_ids(image="image", image_start="begin_of_image", image_end="end_of_image")
    | _ids(video="video", video_start="begin_of_video", video_end="end_of_video"),
    image="<|begin_of_image|><|image|><|end_of_image|>",
    video="<|begin_of_video|><|video|><|end_of_video|>",
    before="{% if loop.first %}[gMASK]<sop>{% endif %}<|{{ message.role }}|>\n",
    after="",
    cue="<|assistant|>\n",
)
PADDLE = Spelling(
    pad="<unk>",
    end="<|end_of_sentence|>",
    others=_marked(
        "begin_of_sentence end_of_sentence IMAGE_START IMAGE_END IMAGE_PLACEHOLDER video_pad"
    ),
    ids=_ids(image="IMAGE_PLACEHOLDER", vision_start="IMAGE_START", vision_end="IMAGE_END")
    | _ids(video="video_pad"),
    image="<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
    video="",
    before="{% if loop.first %}<|begin_of_sentence|>{% endif %}{{ message.role | capitalize }}: ",
    after="{{ '<|end_of_sentence|>' if message.role == 'assistant' else '\\n' }}",
    cue="Assistant: ",
)
