// The least that a driver written in Go could do for isattached.
package main

import (
	"encoding/json"
	"os"
)

func main() {
	json.NewEncoder(os.Stdout).Encode(map[string]any{"status": "Success", "attached": true})
}
