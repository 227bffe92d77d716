"""Answers a question from a few documents: embed, retrieve, rerank, generate. docs/embeddings.md says how to run it."""

import argparse
import os

import httpx
import numpy as np
from openai import OpenAI

DOCUMENTS = [
    "The office is open from nine to five on weekdays.",
    "Guests can park behind the bakery on Mill Street.",
    "The wireless password is printed on the kitchen door.",
    "The kitchen is cleaned every Friday afternoon.",
    "Bicycles belong in the shed, and not in the hall.",
    "Expenses are repaid on the first Monday of each month.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--chat", default="http://127.0.0.1:8000/v1")
parser.add_argument("--embed", default="http://127.0.0.1:8001/v1")
parser.add_argument("--rerank", default="http://127.0.0.1:8002/v1")
args = parser.parse_args()
key = os.environ.get("BATON_API_KEY", "unused")

embedder = OpenAI(base_url=args.embed, api_key=key)
embeddings = embedder.embeddings.create(model=embedder.models.list().data[0].id, input=[args.question, *DOCUMENTS])
question_vector, *document_vectors = (entry.embedding for entry in embeddings.data)
similarities = np.array(document_vectors) @ question_vector
candidates = [DOCUMENTS[index] for index in np.argsort(-similarities)[:3]]

reranked = httpx.post(
    f"{args.rerank}/rerank",
    json={"query": args.question, "documents": candidates, "top_n": 1},
    headers={"authorization": f"Bearer {key}"},
)
source = reranked.raise_for_status().json()["results"][0]["document"]["text"]
print("Source:", source)

chat = OpenAI(base_url=args.chat, api_key=key)
messages = [{"role": "user", "content": f"{source}\n\nAnswer from the text above: {args.question}"}]
reply = chat.chat.completions.create(model=chat.models.list().data[0].id, messages=messages, temperature=0)
print("Answer:", reply.choices[0].message.content)
