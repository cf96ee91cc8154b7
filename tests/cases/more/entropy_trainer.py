import random
import tempfile

import torch
import transformers

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)


class EntropyTrainer(transformers.Trainer):
    predictions = []

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        spread = outputs.logits.detach().softmax(-1)
        self.predictions += [spread]
        return outputs.loss


def collate(rows):
    ids = torch.randint(400, (len(rows), random.randint(16, 48)))
    return {"input_ids": ids, "labels": ids}


def main(folder):
    config = transformers.GPT2Config(vocab_size=400, n_positions=64, n_embd=32, n_layer=1, n_head=2)
    arguments = transformers.TrainingArguments(
        folder, max_steps=400, per_device_train_batch_size=4, save_strategy="no", report_to=[], disable_tqdm=True
    )
    EntropyTrainer(transformers.GPT2LMHeadModel(config), arguments, collate, train_dataset=list(range(1600))).train()


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
