"""Labelling as plain transformers does it, and what the benchmarks share. Needs no extra."""

from disrouter.tasks import prompts

SAMPLES, TEMPERATURE = 10, 0.7


def rendered(tokenizer, query):
    text = prompts.answering(query, "cot").text
    if not tokenizer.chat_template:
        return text
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)


def plain_samples(model, tokenizer, texts, limit, batch_size):
    """Length-sorted `generate` with `num_return_sequences`. Returns the tokens written."""
    seq2seq, end, total = model.config.is_encoder_decoder, tokenizer.eos_token_id, 0
    texts = sorted(texts, key=lambda text: len(tokenizer.encode(text)))
    for start in range(0, len(texts), batch_size):
        inputs = tokenizer(
            texts[start : start + batch_size],
            padding=True,
            padding_side="right" if seq2seq else "left",
            return_tensors="pt",
        ).to(model.device)
        written = model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            num_return_sequences=SAMPLES,
            max_new_tokens=limit,
            pad_token_id=end,
        )[:, 1 if seq2seq else inputs["input_ids"].shape[1] :]
        total += int(((written != end).sum(1) + 1).clamp(max=written.shape[1]).sum())
    return total
