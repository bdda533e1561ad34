"""Draws where the VNode looks: python examples/attention_map.py MODEL SMILES [--output map.svg]."""

import argparse
from pathlib import Path

from rdkit import Chem
from rdkit.Chem.Draw import rdMolDraw2D

import graphormer_fast as gf
from graphormer_fast.molecules.chem import in_canonical_order

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="for instance runs/example/model, from graphormer-fast train")
parser.add_argument("smiles")
parser.add_argument("--layer", type=int, default=-1)
parser.add_argument("--head", type=int, help="default: the mean over all heads")
parser.add_argument("--output", type=Path, default=Path("attention.svg"))
args = parser.parse_args()

model = gf.Graphormer.from_pretrained(args.model)
graph = gf.from_smiles(args.smiles, model.config.canonical)
(maps,) = model.attention_maps(gf.collate([graph], model.config))
# Token 0 is the VNode, and token i + 1 is RDKit's atom i.
by_head = maps[args.layer, :, 0, 1:]
weights = by_head.mean(0) if args.head is None else by_head[args.head]

molecule = Chem.MolFromSmiles(args.smiles)
if model.config.canonical:
    molecule = in_canonical_order(molecule)
colours = {}
for atom, weight in zip(molecule.GetAtoms(), weights.tolist(), strict=True):
    atom.SetProp("atomNote", f"{weight:.0%}")
    strength = weight / float(weights.max())
    colours[atom.GetIdx()] = (1.0, 1 - 0.5 * strength, 1 - strength)

drawing = rdMolDraw2D.MolDraw2DSVG(600, 400)
drawing.DrawMolecule(
    molecule, highlightAtoms=list(colours), highlightAtomColors=colours, highlightBonds=[]
)
drawing.FinishDrawing()
args.output.write_text(drawing.GetDrawingText())
print(f"wrote {args.output}")
