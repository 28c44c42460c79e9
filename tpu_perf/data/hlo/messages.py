"""The fields that we read of XLA's and TPUGraphs' messages. protobuf skips the others."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# name=number, then * if repeated, then :type if it is not an integer.
_FIELDS = {
    "Integers": "values=1*",
    "Shape": "element_type=2 dimensions=3* tuple_shapes=4*:Shape layout=5:Integers",
    "WindowAxis": "size=1 stride=2 low=3 high=4 dilation=5 base_dilation=6 reversal=7",
    "Window": "axes=1*:WindowAxis",
    "ConvolutionAxes": """
        kernel_input=3 kernel_output=4 kernel_spatial=6* input_batch=7 input_feature=8
        output_batch=9 output_feature=10 input_spatial=11*""",
    "SliceAxis": "start=1 limit=2 stride=3",
    "PaddingAxis": "low=1 high=2",
    "Padding": "axes=1*:PaddingAxis",
    "Metadata": "op_name=2:string",
    "Instruction": """
        opcode=2:string shape=3:Shape metadata=7:Metadata parameter_number=9 dimensions=14*
        window=15:Window convolution=16:ConvolutionAxes slices=17*:SliceAxis slice_sizes=20*
        padding=21:Padding id=35 operands=36* callees=38* feature_groups=50 batch_groups=58
        is_stable=60""",
    "Computation": "name=1:string instructions=2*:Instruction id=5 root=6",
    "Module": "name=1:string computations=3*:Computation entry=6",
    "Tile": "kernel=1* output=2* input=3*",
    "OpConfig": "tile=1:Tile",
    "NodeLayouts": "tensors=1*:Integers",
    "Layouts": "nodes=1*:NodeLayouts",
    "ModuleConfig": "layouts=1:Layouts",
    "Profile": "nanoseconds=4",
    "Run": "op=1:OpConfig module=2:ModuleConfig failed=3 profile=4:Profile is_default=5",
    "Tuned": "module=1:Module runs=3*:Run configurable=4*",
    "Kernels": "kernels=1*:Tuned",
}

type Message = Any


def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="tpugraphs.proto", syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            head, _, kind = text.partition(":")
            key, number = head.rstrip("*").split("=")
            field = message.field.add(name=key, number=int(number))
            field.label = field.LABEL_REPEATED if head.endswith("*") else field.LABEL_OPTIONAL
            if kind in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field.TYPE_STRING if kind else field.TYPE_INT64
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _pool()


def parse(name: str, data: bytes) -> Message:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name)).FromString(data)
