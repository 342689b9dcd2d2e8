package main

// void close_in_children(int mark);
import "C"

import "github.com/pinion-ps/pinion/core/socket"

func init() { C.close_in_children(socket.ForkMark) }
