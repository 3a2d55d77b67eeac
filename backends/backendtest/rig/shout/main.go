// Command shout is a server for tests to start in a sandbox. It answers one line in upper case.
//
// Usage: shout NETWORK ADDRESS
package main

import (
	"bufio"
	"io"
	"log"
	"net"
	"os"
	"strings"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: shout NETWORK ADDRESS")
	}
	listener, err := net.Listen(os.Args[1], os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer conn.Close()
			line, _ := bufio.NewReader(conn).ReadString('\n') // a client that has gone gets no answer
			_, _ = io.WriteString(conn, strings.ToUpper(line))
		}()
	}
}
