"""Generate text with GPT-2 from its published files, in a fifth of the memory that its weights take.

Each token is one job, which streams the weights from their file. All tokens after the first have the same
shapes, so they share one trace, one plan and one set of kernels.

    python examples/generate.py "The history of memory" --model openai-community/gpt2 --tokens 30

It needs the packages `tokenizers>=1` and `huggingface-hub`.
"""

import argparse

import gpt2
import jax
import numpy as np

import ooc


def choose(scores, key, temperature):
    return jax.random.categorical(key, scores / temperature) if temperature else scores.argmax()


def step(weights, past, tokens, start, seed, temperature):
    scores, past = gpt2.next_logits(weights, past, tokens, start)
    return choose(scores, jax.random.fold_in(jax.random.key(seed), start + len(tokens)), temperature), past


def generate(weights, prompt, count, seed=0, temperature=0.0):
    """Yield `count` tokens that follow those of `prompt`."""
    jitted = ooc.jit(step, static_argnames="temperature")
    past, tokens, start = gpt2.empty_past(weights, len(prompt) + count), prompt, 0
    for _ in range(count):
        token, past = ooc.persist(jitted(weights, past, np.int32(tokens), start, seed, temperature))
        tokens, start = [int(token)], start + len(tokens)
        yield tokens[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder, or a name on the hub")
    parser.add_argument("--adapters", help="a file that lora.py wrote")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", help="by default, a fifth of the weights")
    options = parser.parse_args(arguments)

    folder = gpt2.files(options.model)
    tokenizer = gpt2.tokenizer(folder)
    weights = gpt2.parameters(ooc.load(folder)) | (ooc.load(options.adapters) if options.adapters else {})
    prompt, longest = tokenizer.encode(options.prompt).ids, len(weights["wpe.weight"])
    if not 0 < len(prompt) <= longest - options.tokens:
        parser.error(f"The prompt must not be empty, and the model takes {longest} tokens in all.")

    text = tokenizer.decode_stream(prompt)
    print(options.prompt, end="", flush=True)
    with ooc.config(memory=options.memory or sum(x.nbytes for x in weights.values()) // 5):
        for token in generate(weights, prompt, options.tokens, options.seed, options.temperature):
            # A character may take several tokens.
            print(text.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
